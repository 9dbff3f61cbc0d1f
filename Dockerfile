# docker build -t toolkit .        docs/containers.md has the commands that run it.
# torch's wheels bring CUDA along, so the base needs only Debian or Ubuntu with Python 3.11 or newer.
ARG BASE=python:3.11-slim-bookworm
FROM $BASE

ARG EXTRAS=s3,gcs,quant,fp8,tensorboard,wandb
COPY . /opt/toolkit
RUN sh /opt/toolkit/scripts/install-in-image.sh "$EXTRAS"

WORKDIR /workspace
CMD ["toolkit", "--help"]
