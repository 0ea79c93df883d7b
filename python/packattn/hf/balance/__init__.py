"""`packattn.balance`: reading what each row costs, dealing the rows of a step, and splitting a micro-batch."""
