"""Three ways to search one space of policies on the user's data."""
