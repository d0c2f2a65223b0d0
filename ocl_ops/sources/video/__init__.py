"""Video files, and folders of frames as DAVIS lays them out."""
