"""`lazyxla preview`: records a script for an accelerator that the machine lacks, and runs none of its programs."""
