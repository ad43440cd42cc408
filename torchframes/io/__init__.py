"""Reads frames from files, and writes results to them. Private."""
