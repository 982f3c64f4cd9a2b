// The client-go peer. Usage: clientgo KIND PODS DELETIONS
//
// It prints "started", then "synced" and a count once its handler has had PODS pods, then "ended"
// and each pod's exit code once it has seen DELETIONS deletions.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"

	corev1 "k8s.io/api/core/v1"

	"podherd.dev/benches/pods"
)

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: clientgo KIND PODS DELETIONS")
	}
	listed, badPods := strconv.Atoi(os.Args[2])
	deletions, badDeletions := strconv.Atoi(os.Args[3])
	config, err := pods.Config()
	if err := errors.Join(badPods, badDeletions, err); err != nil {
		log.Fatal(err)
	}
	client, err := pods.Client(config, os.Args[1])
	if err != nil {
		log.Fatal(err)
	}

	fmt.Println("started")
	count, endings := 0, map[string]int32{}
	err = pods.Inform(context.Background(), client, os.Args[1], func(pod *corev1.Pod, gone bool) {
		if exit := pods.Main(pod).Terminated; exit != nil {
			endings[pod.Name] = exit.ExitCode
		}
		// Sooner than WaitForCacheSync, which polls.
		if count++; count == listed {
			fmt.Println("synced", count)
		}
		if gone {
			if deletions--; deletions == 0 {
				text, _ := json.Marshal(endings)
				fmt.Println("ended", string(text))
			}
		}
	})
	if err != nil {
		log.Fatal(err)
	}
	select {}
}
