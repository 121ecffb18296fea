"""Caffe and hipCaffe."""
