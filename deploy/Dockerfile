# From the repository's top: docker build -f deploy/Dockerfile -t rehost .
# This file has not been built. The commands in it are those that the tests run outside Docker.
FROM python:3.11-slim-bookworm

# torch compiles GPU kernels as it runs, and a model's requirements may come as source or from git.
# ffmpeg decodes audio, MXNet needs the two libraries, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        build-essential git ffmpeg libgomp1 libquadmath0 wget \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=images,sklearn
COPY . /tmp/rehost
RUN pip install --no-cache-dir --constraint /tmp/rehost/constraints.txt "/tmp/rehost[${EXTRAS}]" \
    && rm -rf /tmp/rehost

# Kubernetes's runAsNonRoot accepts only a numeric user. That user owns the working folder.
RUN useradd --create-home --user-group --uid 1000 rehost
USER 1000:1000
WORKDIR /home/rehost
# With this, NVIDIA's container runtime lends the driver to an image that is not its own.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000

# Give /home/rehost a volume. What has been deployed is recorded in .rehost there, and captured
# records wait in .cache/rehost until they are sent.
# Callers outside the container are refused, unless it has REHOST_API_KEY or REHOST_ALLOW_ANONYMOUS=1.
# The command is what to serve: archives, S3 addresses, or a Serve config.
ENTRYPOINT ["rehost", "serve", "--host", "0.0.0.0"]
CMD ["/models"]
