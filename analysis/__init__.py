"""Contrast ratios, metrics, statistics and reports for any prostate cancer detector."""
