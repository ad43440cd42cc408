"""What all op families share: registration, argument checks and the cache of plans."""
