# Measures another tool's head, or one of ours for a related model, on a target. If it works, writes a copy bound to it.
#
#   eagle adopt head=user/their-eagle3-head target=my/fine-tune out=heads/adopted
#
defaults:
  - target
  - _self_

head: ???  # Official EAGLE-1 or EAGLE-3, SpecForge, speculators or eagle-heads: a folder or a Hub id.
out: ???  # The folder for the bound copy.
taps: null  # Layers whose inputs the head reads, as [2,16,29], if its config has them wrong.
questions: []  # To measure on. Default: a small set that ships with the package.
limit: 16  # Questions.
max_new_tokens: 64  # In each answer.
