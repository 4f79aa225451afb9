chunked: true # split a long prompt into chunks that share their steps with running decodes
chunk_size: 512 # the most prompt tokens in one step
