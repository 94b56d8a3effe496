"""Runs random pycaffe programs under BVLC Caffe and under Grouphead, and compares all they see."""
