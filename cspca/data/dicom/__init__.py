"""DICOM: finding the series in a folder or zip, choosing one, and stacking its slices."""
