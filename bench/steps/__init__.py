"""`run.py --model`: whole steps, in real trainers or in a hand-written loop."""
