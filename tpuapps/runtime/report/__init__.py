"""What a run tells its user: profiles, energy and progress."""
