"""What a run will need and how long it will take, worked out without loading weights."""
