package main

import (
	"bytes"
	"fmt"
	"log"
	"os"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// process is a contender, which the kernel accounts for.
type process struct {
	*exec.Cmd
	began time.Time
}

func start(command *exec.Cmd) process {
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	began := time.Now()
	check(command.Start())
	return process{command, began}
}

func (p process) stop() {
	check(p.Process.Kill())
	_ = p.Wait()
}

// cpu is the user and system time of all its threads so far, in microseconds.
func (p process) cpu() float64 { return cpuOf(p.Process.Pid) }

func cpuOf(pid int) float64 {
	// What clock_getcpuclockid(3) returns.
	clock := int32(^pid<<3 | 2)
	var used unix.Timespec
	check(unix.ClockGettime(clock, &used))
	return float64(used.Nano()) / 1e3
}

// settledCPU waits for the work that follows a burst: podherd's checkpoint, and Go's collector.
func (p process) settledCPU() float64 {
	time.Sleep(2500 * time.Millisecond)
	used := 0.0
	poll("a contender to go quiet", 300*time.Millisecond, func() bool {
		before := used
		used = p.cpu()
		return used-before < 3000
	})
	return used
}

// calm waits until it uses less than a fifth of a core.
func (p process) calm() {
	const window = 250 * time.Millisecond
	poll("a contender to calm down", 0, func() bool {
		before := p.cpu()
		time.Sleep(window)
		return p.cpu()-before < float64(window.Microseconds())/5
	})
}

// peakMiB is its largest resident size so far.
func (p process) peakMiB() float64 {
	return mebibytes(fmt.Sprintf("/proc/%d/status", p.Process.Pid), "VmHWM:")
}

// settledMiB is its resident size once it is quiet.
func (p process) settledMiB() float64 {
	p.settledCPU()
	return mebibytes(fmt.Sprintf("/proc/%d/status", p.Process.Pid), "VmRSS:")
}

func mebibytes(file, field string) float64 { return procField(file, field) / 1024 }

func procField(file, field string) (number float64) {
	_, rest, _ := bytes.Cut(must(os.ReadFile(file)), []byte(field))
	must(fmt.Sscan(string(rest), &number))
	return number
}

// guardMemory gives up long before the kernel would have to kill something.
func guardMemory() {
	for range time.Tick(200 * time.Millisecond) {
		if mebibytes("/proc/meminfo", "MemAvailable:") < mebibytes("/proc/meminfo", "MemTotal:")/5 {
			log.Fatal("less than a fifth of the machine's memory is left; try fewer -pods")
		}
	}
}
