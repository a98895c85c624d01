"""Tests of the communication between replicas."""
