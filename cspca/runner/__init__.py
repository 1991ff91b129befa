"""Bundle folders, and what MONAI's runner leaves undone when it runs their configs."""
