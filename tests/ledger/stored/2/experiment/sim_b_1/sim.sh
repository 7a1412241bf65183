echo second $sample
