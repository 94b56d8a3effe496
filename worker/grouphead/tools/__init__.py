"""Caffe's tools for data and for old files. Each gives the lines of its log as it works."""
