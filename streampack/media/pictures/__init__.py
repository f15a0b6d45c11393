"""Pictures: opening them, and turning them into tokens and pixels."""
