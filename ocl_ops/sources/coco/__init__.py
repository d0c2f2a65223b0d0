"""COCO: instances, stuff, panoptic segments, keypoints and captions."""
