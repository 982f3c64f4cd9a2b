# From the top of the repository: docker build -f deploy/Dockerfile -t podherd .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock build.rs ./
COPY proto proto
COPY src src
# Cargo wants the test and bench targets that the manifest names to exist.
COPY tests tests
COPY benches/history benches/history
RUN cargo build --profile dist --locked --bin podherd

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/dist/podherd /usr/local/bin/podherd
USER 65532:65532
EXPOSE 50051 50052
ENTRYPOINT ["/usr/local/bin/podherd"]
CMD ["serve"]
