# An image in which any user trains with the native ops, and which holds no compiler.
#
#   docker build -f examples/Dockerfile -t syncnorm .
#
# For GPUs, add --build-arg 'TENSORFLOW=tensorflow[and-cuda]'.

FROM python:3.11-slim AS base
ARG TENSORFLOW=tensorflow
COPY setup.py pyproject.toml README.md LICENSE /opt/source/
COPY tf_syncnorm /opt/source/tf_syncnorm
RUN pip install --no-cache-dir "$TENSORFLOW" /opt/source
# By default, the ops would be kept in root's home, where no other user looks for them.
ENV XDG_CACHE_HOME=/opt/cache
# Other programs keep their caches there too, so every user may add to the folder. The sticky bit
# keeps them from replacing root's build. Without it, tf_syncnorm would refuse to load that.
RUN mkdir -m 1777 "$XDG_CACHE_HOME"

FROM base AS builder
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python -m tf_syncnorm build

FROM base
COPY --from=builder /opt/cache/tf_syncnorm /opt/cache/tf_syncnorm
