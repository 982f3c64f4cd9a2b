# From the top of the repository: docker build -f deploy/Dockerfile -t podherd .

# The older Debian builds, so that the program also runs on hosts with an older C library.
ARG RUST_IMAGE=docker.io/library/rust:1.95.0-bookworm
ARG BASE_IMAGE=gcr.io/distroless/cc-debian13:nonroot

FROM $RUST_IMAGE AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock build.rs ./
COPY proto proto
COPY src src
# The caches keep the dependencies built. podherd itself is cleaned first, since Cargo goes by the
# times of files, and would take the cached program for newer than another checkout's sources.
RUN --mount=type=cache,id=podherd-registry,target=/usr/local/cargo/registry \
    --mount=type=cache,id=podherd-target,target=/src/target,sharing=locked \
    cargo clean --profile dist --locked --package podherd && \
    cargo build --profile dist --locked --bin podherd && \
    cp target/dist/podherd /podherd

FROM $BASE_IMAGE
COPY --from=build /podherd /usr/local/bin/podherd
USER 65532:65532
EXPOSE 50051 50052
ENTRYPOINT ["/usr/local/bin/podherd"]
CMD ["serve"]
