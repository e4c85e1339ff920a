"""Saving off the training path: snapshots in RAM, and the saver processes that take them and write them to disk.

A *snapshot* is one step's state in /dev/shm. Each rank keeps the elements that it owns, in one of a few *slots*. A step
is *whole* once every rank has committed a slot of it. Start reading at manager.py.
"""
