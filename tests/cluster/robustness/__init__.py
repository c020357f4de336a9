"""A robustness test in the manner of etcd's: random faults under load, and then a check of all that clients saw.

`schedule` draws the faults from a seed, `trial` inflicts them and records a `History`, and `checker` judges that.
"""
