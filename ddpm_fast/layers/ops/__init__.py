"""One module per layer: its public function, argument checks, eager form and launch plan."""
