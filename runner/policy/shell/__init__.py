"""What a shell command would run, set and write, read without running it. Start at `script.read_script`."""
