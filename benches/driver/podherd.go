package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/encoding/protowire"
)

const podherd = "podherd"

// setup is how a podherd differs from the default one.
type setup struct {
	kubeconfig string
	// store is a database's URL, which takes the place of the data directory.
	store string
	// replica keeps the logs of those that run at once apart.
	replica int
	// webhooks is where it serves those, if at all.
	webhooks string
}

// server is podherd as users run it: with a store, and its default log, which goes to a file.
type server struct {
	process
	setup
	address, admin string
	directory      string
	// ctx ends the subscribers before the server, so that any other end of a stream is an error.
	ctx    context.Context
	cancel context.CancelFunc
}

func startPodherd(kubeconfig string) *server {
	return setup{kubeconfig: kubeconfig}.start()
}

func (with setup) start() *server {
	addresses := freeAddresses(2)
	s := &server{setup: with, address: addresses[0], admin: addresses[1], directory: must(os.MkdirTemp(*work, "data"))}
	s.ctx, s.cancel = context.WithCancel(ctx)

	config := fmt.Sprintf("data_dir: %q\n", filepath.Join(s.directory, "data"))
	if with.store != "" {
		config = fmt.Sprintf("store: {url: %q}\n", with.store)
	}
	if with.webhooks != "" {
		config += fmt.Sprintf("protect: {listen: %q, cert_file: %q, key_file: %q}\n",
			with.webhooks, clusterFile("apiserver.crt"), clusterFile("apiserver.key"))
	}
	configFile := filepath.Join(s.directory, "config.yaml")
	check(os.WriteFile(configFile, []byte(config), 0o600))

	command := exec.Command(*podherdBin, "serve", "--config", configFile, "--kubeconfig", with.kubeconfig,
		"--listen", s.address, "--admin-listen", s.admin)
	logFile := must(os.Create(filepath.Join(*work, fmt.Sprintf("podherd-%d.log", with.replica))))
	defer logFile.Close()
	command.Stderr = logFile
	s.process = start(command)
	poll("podherd to listen; see "+logFile.Name(), time.Millisecond, func() bool {
		connection, err := net.Dial("tcp", s.address)
		return err == nil && connection.Close() == nil
	})
	return s
}

func freeAddresses(count int) (addresses []string) {
	for range count {
		free := must(net.Listen("tcp", "127.0.0.1:0"))
		defer free.Close()
		addresses = append(addresses, free.Addr().String())
	}
	return addresses
}

func (s *server) stop() {
	s.cancel()
	s.process.stop()
	check(os.RemoveAll(s.directory))
}

// metric adds up a metric's values, over all its labels.
func (s *server) metric(name string) (sum int) {
	answer := must(http.Get("http://" + s.admin + "/metrics"))
	defer answer.Body.Close()
	for line := range strings.Lines(string(must(io.ReadAll(answer.Body)))) {
		if series, value, _ := strings.Cut(line, "} "); strings.HasPrefix(series, name+"{") {
			sum += int(must(strconv.ParseFloat(strings.TrimSpace(value), 64)))
		}
	}
	return sum
}

// task is what the benchmark reads of a podherd.v1.Task.
type task struct {
	name     string
	state    uint64
	exitCode int32
	gone     bool
	job      string
}

// Values of podherd.v1.TaskState.
const (
	stateRunning     = 4
	stateTerminating = 5
	stateSucceeded   = 6
	stateFailed      = 7
)

// Fields of podherd.v1.WatchTaskStatesResponse.
const (
	taskTag   = 2
	syncedTag = 5
	resetTag  = 6
)

// ending is the exit code, if the task has the verdict that goes with it.
func (t task) ending() (code int32, ok bool) {
	return t.exitCode, t.state == stateSucceeded && t.exitCode == 0 || t.state == stateFailed && t.exitCode != 0
}

// openWatch calls WatchTaskStates on a new connection, which lasts until the server is stopped.
func (s *server) openWatch() grpc.ClientStream {
	connection := must(grpc.NewClient(s.address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(),
		// With a window that adapts, grpc-go answers nearly every message with a ping.
		grpc.WithStaticStreamWindowSize(1<<20), grpc.WithStaticConnWindowSize(1<<20)))
	context.AfterFunc(s.ctx, func() { connection.Close() })
	stream := must(connection.NewStream(s.ctx, &grpc.StreamDesc{ServerStreams: true},
		"/podherd.v1.PodLifecycleService/WatchTaskStates", grpc.ForceCodec(rawCodec{})))
	check(stream.SendMsg(new([]byte)))
	return stream
}

// subscribe watches all tasks, on a connection of its own. It returns the size of the snapshot once it
// has synced, and passes each later change to handle.
func (s *server) subscribe(handle func(task)) int {
	stream := s.openWatch()
	synced := make(chan int, 1)
	go func() {
		snapshot, isLive := 0, false
		for {
			var message []byte
			if err := stream.RecvMsg(&message); s.ctx.Err() != nil {
				return
			} else if err != nil {
				log.Fatalf("a subscriber's stream ended: %v", err)
			}
			eachField(message, func(tag protowire.Number, body []byte, _ uint64) {
				switch {
				case tag == taskTag && isLive:
					handle(readTask(body))
				case tag == taskTag:
					snapshot++
				case tag == syncedTag:
					isLive = true
					synced <- snapshot
				case tag == resetTag:
					log.Fatal("a subscriber was reset")
				}
			})
		}
	}()
	return receive(synced, "a subscriber to sync")
}

// mustSubscribe also requires a complete snapshot.
func (s *server) mustSubscribe(tasks int, handle func(task)) {
	if got := s.subscribe(handle); got != tasks {
		log.Fatalf("podherd's snapshot has %d tasks, not %d", got, tasks)
	}
}

func readTask(message []byte) (t task) {
	eachField(message, func(tag protowire.Number, body []byte, number uint64) {
		switch tag {
		case 4:
			t.name = string(body)
		case 7:
			t.state = number
		case 13:
			t.exitCode = int32(number)
		case 22:
			t.gone = number != 0
		case 26:
			t.job = string(body)
		}
	})
	return t
}

// eachField reads the two wire types that podherd's messages have, which spares the benchmark generated code.
func eachField(message []byte, visit func(tag protowire.Number, body []byte, number uint64)) {
	for len(message) > 0 {
		tag, kind, length := protowire.ConsumeField(message)
		check(protowire.ParseError(length))
		value := message[protowire.SizeTag(tag):length]
		if kind == protowire.BytesType {
			body, _ := protowire.ConsumeBytes(value)
			visit(tag, body, 0)
		} else {
			number, _ := protowire.ConsumeVarint(value)
			visit(tag, nil, number)
		}
		message = message[length:]
	}
}

type rawCodec struct{}

func (rawCodec) Name() string                        { return "proto" }
func (rawCodec) Marshal(message any) ([]byte, error) { return *message.(*[]byte), nil }
func (rawCodec) Unmarshal(data []byte, into any) error {
	*into.(*[]byte) = data
	return nil
}
