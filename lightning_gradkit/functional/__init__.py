"""Plain torch: nothing here knows Lightning."""
