"""Results in the forms in which they leave or enter: a Python object, DICOM, another detector's maps."""
