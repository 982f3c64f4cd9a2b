<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>

  <parent>
    <groupId>dev.podherd</groupId>
    <artifactId>podherd-parent</artifactId>
    <version>0.3.0</version>
    <relativePath>../../pom.xml</relativePath>
  </parent>

  <artifactId>podherd-scala_2.12</artifactId>
  <description>podherd's client for Scala 2.12</description>

  <dependencies>
    <dependency>
      <groupId>dev.podherd</groupId>
      <artifactId>podherd-client</artifactId>
      <version>${project.version}</version>
    </dependency>
    <dependency>
      <groupId>org.scala-lang</groupId>
      <artifactId>scala-library</artifactId>
      <version>${scala.version}</version>
    </dependency>
    <dependency>
      <groupId>dev.podherd</groupId>
      <artifactId>podherd-client</artifactId>
      <version>${project.version}</version>
      <type>test-jar</type>
      <scope>test</scope>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin>
        <groupId>net.alchim31.maven</groupId>
        <artifactId>scala-maven-plugin</artifactId>
        <configuration>
          <sourceDir>${project.basedir}/../src/main/scala</sourceDir>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
