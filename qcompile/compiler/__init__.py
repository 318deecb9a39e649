"""From a graph to what runs it: plan, partition, schedule, or hand over."""
