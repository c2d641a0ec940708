"""Where the probe meets torch. Only classes and functions are patched, never a model or optimizer,
so pickles, copies, scripts and exports of those carry nothing of ours.
"""
