"""Analyses and rewrites model graphs for quantisation."""
