"""Tools for whole models. Each has a folder, and `shared` holds what several of them need.

Some terms recur. A norm is a batch or group normalisation layer. A stock layer is one of Keras's
own. A holder is a layer or model with other layers inside it. A node is one call of a layer in the
graph of a functional model. `found` is what `shared.tree.layer_paths` returns for the model.
"""
