"""Running unattended: beside a hospital's archive, and in the PI-CAI challenge."""
