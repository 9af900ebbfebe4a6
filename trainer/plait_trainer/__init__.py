"""Trains Medusa heads and EAGLE drafts on what the target model itself writes."""
