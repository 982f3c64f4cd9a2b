package main

import (
	"context"
	"net"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
)

// Without authentication, podherd tells callers apart by their address.
const (
	ordinaryHost = "127.0.0.1"
	abuserHost   = "127.0.0.2"
)

// caller is one connection to podherd, which lasts until the server is stopped.
type caller struct {
	connection *grpc.ClientConn
	ctx        context.Context
}

func (s *server) dial(from string) caller {
	transport := insecure.NewCredentials()
	if s.secure {
		transport = must(credentials.NewClientTLSFromFile(clusterFile("ca.crt"), ""))
	}
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}
	connection := must(grpc.NewClient(s.address, grpc.WithTransportCredentials(transport), grpc.WithNoProxy(),
		grpc.WithContextDialer(func(ctx context.Context, to string) (net.Conn, error) { return dialer.DialContext(ctx, "tcp", to) }),
		// With a window that adapts, grpc-go answers nearly every message with a ping.
		grpc.WithStaticStreamWindowSize(1<<20), grpc.WithStaticConnWindowSize(1<<20)))
	context.AfterFunc(s.ctx, func() { connection.Close() })
	return caller{connection, s.ctx}
}

func (c caller) withToken(token string) caller {
	c.ctx = metadata.AppendToOutgoingContext(c.ctx, "authorization", "Bearer "+token)
	return c
}

func (c caller) withCancel() (caller, context.CancelFunc) {
	ctx, cancel := context.WithCancel(c.ctx)
	return caller{c.connection, ctx}, cancel
}

// open starts a call of either kind. A refusal comes with the first read.
func (c caller) open(method string, request []byte) (grpc.ClientStream, error) {
	stream, err := c.connection.NewStream(c.ctx, &grpc.StreamDesc{ServerStreams: true},
		"/podherd.v1.PodLifecycleService/"+method, grpc.ForceCodec(rawCodec{}))
	if err != nil {
		return nil, err
	}
	return stream, stream.SendMsg(&request)
}

// read passes a call's messages to handle until that returns false. It leaves a stream open.
func (c caller) read(method string, request []byte, handle func(message []byte) (more bool)) error {
	stream, err := c.open(method, request)
	for err == nil {
		var message []byte
		if err = stream.RecvMsg(&message); err == nil && !handle(message) {
			break
		}
	}
	return err
}

// call returns the first message, and hangs up.
func (c caller) call(method string, request ...[]byte) (answer []byte, err error) {
	c, cancel := c.withCancel()
	defer cancel()
	err = c.read(method, slices.Concat(request...), func(message []byte) bool {
		answer = message
		return false
	})
	return answer, err
}

// snapshot opens a watch, which it leaves open, and counts the tasks up to its first sync.
func (c caller) snapshot(request []byte) (tasks int, err error) {
	err = c.read("WatchTaskStates", request, func(message []byte) bool {
		tasks += len(fieldsOf(message, taskTag))
		return fieldsOf(message, syncedTag) == nil
	})
	return tasks, err
}

// Fields that have the same number in every request that has them.
const (
	namespaceTag = 2
	nodeTag      = 2
	selectorTag  = 3
	keysTag      = 5
)

// naming is a GetTaskRequest or a KillTaskRequest.
func naming(number int) []byte {
	const podNameTag = 5
	return slices.Concat(text(namespaceTag, namespace), text(podNameTag, podName(number)))
}

func text[T ~string | ~[]byte](tag protowire.Number, value T) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, tag, protowire.BytesType), []byte(value))
}

func yes(tag protowire.Number) []byte {
	return protowire.AppendVarint(protowire.AppendTag(nil, tag, protowire.VarintType), 1)
}

// fieldsOf has one body for each time that a field occurs.
func fieldsOf(message []byte, wanted protowire.Number) (bodies [][]byte) {
	eachField(message, func(tag protowire.Number, body []byte, _ uint64) {
		if tag == wanted {
			bodies = append(bodies, body)
		}
	})
	return bodies
}
