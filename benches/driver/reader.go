package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

const curl = "curl, which only reads"

// reader takes the bytes of a watch and throws them away, which shows what being woken and reading cost.
type reader struct {
	process
	startCPU float64
}

func (c *cluster) startReader() reader {
	var now corev1.PodList
	check(onPods(c.Get()).Param("limit", "1").Do(ctx).Into(&now))
	command := exec.Command("curl", "-q", "--silent", "--show-error", "--fail", "--http1.1", "--noproxy", "*",
		"--cacert", clusterFile("ca.crt"), "--header", "@"+clusterFile("auth-header"),
		"--header", "Accept: "+runtime.ContentTypeProtobuf, c.config.Host+"/api/v1/pods?watch=true&resourceVersion="+now.ResourceVersion)
	command.Stderr = os.Stderr
	p := start(command)
	time.Sleep(time.Second)
	return reader{p, p.cpu()}
}

// finish returns the CPU that it has used on the watch, of which it must have read this many bytes.
func (r reader) finish(atLeast float64) float64 {
	defer r.stop()
	if ended := must(unix.Wait4(r.Process.Pid, nil, unix.WNOHANG, nil)); ended != 0 {
		log.Fatal("curl's watch ended early")
	}
	if read := procField(fmt.Sprintf("/proc/%d/io", r.Process.Pid), "wchar:"); read < atLeast {
		log.Fatalf("curl read only %.0f bytes, of at least %.0f", read, atLeast)
	}
	return r.cpu() - r.startCPU
}
