"""The Keras layers: their arguments, inputs, weights and moving statistics.

A training call of a batch norm goes through `batch_norm` (the Keras class), `modes` (which way to
train), `shards` (the checked input) and `moving` (the moving statistics), and from there into
`core.passes`, which holds the mathematics.

Three terms recur. A map is one input tensor, as in "feature map". The stock layer is Keras's own
layer of the same name. A message is the vector of sums that the replicas add up in one all-reduce.

Comments name upstream files by their installed paths: `keras/src` is Keras 3, and `tf_keras/src` is
Keras 2.
"""
