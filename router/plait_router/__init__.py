"""The router: HTTP, text, scheduling and the acceptance of drafts."""
