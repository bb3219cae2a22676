# The server. docs/platforms.md shows how to run it.
FROM python:3.12-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY . /source
# The image may run on any processor, so it needs every tier.
RUN python -m venv /opt/rlx-run \
    && /opt/rlx-run/bin/pip install --no-cache-dir /source -Ccmake.define.RLX_ALL_TIERS=ON

FROM python:3.12-slim-bookworm
COPY --from=build /opt/rlx-run /opt/rlx-run
RUN useradd --uid 10001 --user-group --home-dir /data rlx && install -d -o rlx -g rlx /data
USER 10001:10001
WORKDIR /data
# Downloads and settings go to /data, whichever user runs it.
ENV PATH=/opt/rlx-run/bin:$PATH HOME=/data
VOLUME /data
EXPOSE 8080
HEALTHCHECK --start-period=10m CMD ["python", "-c", \
    "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/health')"]
# On this address the server wants a key. Without RLX_API_KEY it makes one up, and prints it.
ENTRYPOINT ["rlx-run", "serve", "--host", "0.0.0.0", "--port", "8080"]
