"""Links: LeRobot's `meta/` for a view whose rows stay where they are."""
