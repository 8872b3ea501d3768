"""Ranks: finding them under any launcher, their collectives, signals, and the lock on a folder."""
