"""Averages over time that resist outliers."""
