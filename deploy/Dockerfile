# From the top of the checkout:  docker build -f deploy/Dockerfile -t sandbank .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY .cargo .cargo
COPY crates crates
RUN cargo build --release --locked -p sandbank-cli

# This /usr is also what sandboxes see as the image `host`, so add what yours need.
FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates curl e2fsprogs git procps python3 python3-pip python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/sandbank /usr/local/bin/sandbank
ENV SANDBANK_DATA_DIR=/var/lib/sandbank/data
VOLUME /var/lib/sandbank
EXPOSE 7263
ENTRYPOINT ["sandbank"]
CMD ["serve", "--listen", "0.0.0.0:7263"]
