"""Taking trained weights to another site: exporting, attaching and calibrating them."""
