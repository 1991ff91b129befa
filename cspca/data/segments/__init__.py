"""Masks with named segments: DICOM SEG and RTSTRUCT, and 3D Slicer's .seg.nrrd."""
