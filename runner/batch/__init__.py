"""Many rehearsals at once, from one file."""
