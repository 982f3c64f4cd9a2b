package main

import (
	"crypto/rand"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

// postgres is a throwaway PostgreSQL on loopback, with TLS, a password and otherwise its defaults.
type postgres struct {
	process
	directory, address, password string
}

func startPostgres() *postgres {
	p := &postgres{directory: must(os.MkdirTemp(*work, "postgres")), address: freeAddresses(1)[0], password: rand.Text()}
	check(os.WriteFile(filepath.Join(p.directory, "password"), []byte(p.password), 0o600))
	p.run("initdb", "--username=podherd", "--pwfile=password", "--auth=scram-sha-256", "--no-locale", "--encoding=UTF8", "data")

	host, port, err := net.SplitHostPort(p.address)
	check(err)
	command := p.command("postgres", "-D", "data", "-h", host, "-p", port, "--unix_socket_directories=",
		"--ssl=on", "--ssl_cert_file="+clusterFile("apiserver.crt"), "--ssl_key_file="+clusterFile("apiserver.key"))
	logFile := must(os.Create(filepath.Join(*work, "postgres.log")))
	defer logFile.Close()
	command.Stderr = logFile
	p.process = start(command)
	poll("PostgreSQL; see "+logFile.Name(), 100*time.Millisecond, func() bool {
		return p.command("pg_isready", "--host", host, "--port", port, "--username=podherd").Run() == nil
	})
	return p
}

// create returns the URL of a new database.
func (p *postgres) create(name string) string {
	p.run("psql", "--no-psqlrc", "--command", "CREATE DATABASE "+name, p.url("postgres"))
	return p.url(name)
}

func (p *postgres) url(database string) string {
	return fmt.Sprintf("postgres://podherd:%s@%s/%s?sslmode=require", p.password, p.address, database)
}

func (p *postgres) stop() {
	check(p.Process.Signal(syscall.SIGQUIT))
	_ = p.Wait()
	check(os.RemoveAll(p.directory))
}

// These programs refuse to run as root, so root runs them in a user namespace where it has another number.
func (p *postgres) command(words ...string) *exec.Cmd {
	if os.Geteuid() == 0 {
		words = append([]string{"unshare", "--map-user=65534", "--map-group=65534"}, words...)
	}
	command := exec.Command(words[0], words[1:]...)
	command.Dir = p.directory
	return command
}

func (p *postgres) run(words ...string) {
	if output, err := p.command(words...).CombinedOutput(); err != nil {
		log.Fatalf("%s: %v: %s", words[0], err, output)
	}
}
