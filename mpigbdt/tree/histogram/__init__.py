"""Lay out, plan, schedule and build the histograms of the dense columns."""
