"""The gRPC protocol between the router and the shards."""
