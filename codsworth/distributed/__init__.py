"""Ranks: finding each other under any launcher, collectives, hangs, signals, and the lock on a folder."""
